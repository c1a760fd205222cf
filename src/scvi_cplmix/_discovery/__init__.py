"""From the codes of some cells to the groups that the arms agree on."""

"""From a dataset to a model: the stages of a fit, in their order."""

"""Dataset → Cells: projection, batch correction and smoothing over a graph."""

"""AnnData → Dataset: the matrix, its units, its genes, covariates and the graph."""

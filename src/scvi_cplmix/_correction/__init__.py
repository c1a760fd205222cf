"""The shifts of batches and covariates."""

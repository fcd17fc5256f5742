"""What every sampler is built from: pytrees, targets, constraints, the Metropolis rule, the driver."""

"""The kernel engine: a kernel tree is lowered once to a `KernelPlan`, which a driver evaluates."""

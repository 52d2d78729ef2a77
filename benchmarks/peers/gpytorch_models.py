"""GPyTorch, set up as its tutorials advise. Inputs and targets arrive standardised."""

import time

import gpytorch
import numpy as np
import torch
from gpytorch import variational

# Cholesky beats GPyTorch's default conjugate gradients on a CPU at these sizes, and is exact.
cholesky_only = gpytorch.settings.fast_computations(False, False, False)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, X, y):
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.MaternKernel(nu=2.5, ard_num_dims=X.shape[1])
        )

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, Z, distribution, trainable):
        super().__init__(variational.VariationalStrategy(self, Z, distribution(len(Z)), trainable))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(ard_num_dims=Z.shape[1])
        )

    def forward(self, X):
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))


def exact_value_and_gradient(X, y):
    X, y = torch.tensor(X), torch.tensor(y)
    model = Exact(X, y).double()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def evaluate():
        model.zero_grad()
        with cholesky_only:
            evidence(model(X), y).backward()

    return evaluate


def exact_predictor(X, y):
    model = Exact(torch.tensor(X), torch.tensor(y)).double().eval()

    def predict(X_new):
        with torch.no_grad(), cholesky_only, gpytorch.settings.fast_pred_var():
            parts = (model.likelihood(model(part)) for part in torch.tensor(X_new).split(1024))
            return [(part.mean, part.stddev) for part in parts]

    return predict


class Trainer:
    """A stochastic variational GP, with Adam alone or with natural gradients for q(u)."""

    def __init__(
        self,
        X,
        y,
        Z,
        batch_size,
        dtype,
        *,
        natural,
        learning_rate=0.01,
        binary=False,
        trainable=True,
        device="cpu",
    ):
        self.dtype = getattr(torch, dtype)
        self.X, self.y, Z = (
            torch.tensor(array, dtype=self.dtype, device=device) for array in (X, y, Z)
        )
        self.batch_size = batch_size
        distribution = (
            variational.NaturalVariationalDistribution
            if natural
            else variational.CholeskyVariationalDistribution
        )
        likelihoods = gpytorch.likelihoods
        self.model = Variational(Z, distribution, trainable).to(device, self.dtype)
        self.likelihood = (
            likelihoods.BernoulliLikelihood() if binary else likelihoods.GaussianLikelihood()
        ).to(device, self.dtype)
        self.bound = gpytorch.mlls.VariationalELBO(self.likelihood, self.model, len(y))
        by_adam = self.model.hyperparameters() if natural else self.model.parameters()
        self.optimisers = [
            torch.optim.Adam([*by_adam, *self.likelihood.parameters()], lr=learning_rate)
        ]
        if natural:
            self.optimisers.append(
                gpytorch.optim.NGD(self.model.variational_parameters(), len(y), lr=0.1)
            )

    def step(self):
        rows = torch.randint(len(self.y), (self.batch_size,), device=self.y.device)
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        with cholesky_only:
            (-self.bound(self.model(self.X[rows]), self.y[rows])).backward()
        for optimiser in self.optimisers:
            optimiser.step()

    def train_for(self, seconds):
        self.model.train()
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            self.step()

    def predict(self, X):
        """Return the predictive mean (for labels, a probability) and standard deviation."""
        self.model.eval()
        with torch.no_grad(), cholesky_only:
            blocks = torch.tensor(X, dtype=self.dtype, device=self.y.device).split(1024)
            parts = (self.likelihood(self.model(block)) for block in blocks)
            return np.hstack([torch.stack([part.mean, part.stddev]).cpu() for part in parts])

"""A small convolutional GAN that learns to write the bundled 8 x 8 digits.

python examples/gan.py        two minutes on one CPU core; the sample grids go to the run's media/

Two models, two optimizers, no validation and no score.
"""

from utils import experiment  # isort: skip  (first, so that torch is loaded only once)

import copy

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.functional import softplus

from utils.base.files import ROOT
from utils.run import Run


def load_digits() -> Tensor:
    """[1797, 1, 8, 8], from -1 to 1."""
    rows = np.loadtxt(ROOT / "readers/digits.csv.gz", delimiter=",", dtype=np.float32)
    return torch.from_numpy(rows[:, :64] / 8 - 1).reshape(-1, 1, 8, 8)


def make_generator(latent: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(latent, 2 * width * 4 * 4),
        nn.Unflatten(1, (2 * width, 4, 4)),
        nn.GroupNorm(8, 2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),  # to 8 x 8
        nn.GroupNorm(8, width),
        nn.ReLU(),
        nn.Conv2d(width, 1, 3, padding=1),
        nn.Tanh(),
    )


def make_discriminator(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),  # to 4 x 4
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(2 * width * 4 * 4, 4 * width),
        nn.LeakyReLU(0.2),
        nn.Linear(4 * width, 1),
    )


def noisy(images: Tensor) -> Tensor:
    """Real pixels take only 17 values, which would give the fakes away."""
    return images + 0.1 * torch.randn_like(images)


@experiment(
    max_steps=4000,
    batch_size=64,
    latent=32,  # the size of the noise
    width=32,  # channels
    lr=1e-3,
    average=0.99,  # samples come from a running average of the generator's weights
    sample_every=500,
    log_every=100,
)
def train(cfg: DictConfig, run: Run) -> None:
    digits = load_digits().to(run.device)
    generator = make_generator(cfg.latent, cfg.width).to(run.device)
    discriminator = make_discriminator(cfg.width).to(run.device)
    averaged = copy.deepcopy(generator).requires_grad_(False)
    g_optimizer = torch.optim.Adam(generator.parameters(), cfg.lr, betas=(0.5, 0.99))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), cfg.lr, betas=(0.5, 0.99))
    fixed_noise = torch.randn(64, cfg.latent, device=run.device)  # the same after a resume
    run.save_image("real", -digits[:64])  # negated, for ink on white

    # What is listed here gets its own entry in each checkpoint, under these names.
    for _ in run.steps(
        cfg.max_steps,
        generator=generator,
        discriminator=discriminator,
        averaged=averaged,
        g_optimizer=g_optimizer,
        d_optimizer=d_optimizer,
    ):
        real = digits[torch.randint(len(digits), (cfg.batch_size,))]
        fake = generator(torch.randn(cfg.batch_size, cfg.latent, device=run.device))

        d_loss = softplus(-discriminator(noisy(real))).mean()
        d_loss = d_loss + softplus(discriminator(noisy(fake.detach()))).mean()
        d_loss.backward()
        d_optimizer.step()
        d_optimizer.zero_grad()

        g_loss = softplus(-discriminator(noisy(fake))).mean()
        g_loss.backward(inputs=list(generator.parameters()))  # and none for the discriminator
        g_optimizer.step()
        g_optimizer.zero_grad()
        for mean, weight in zip(averaged.parameters(), generator.parameters(), strict=True):
            mean.lerp_(weight.detach(), 1 - cfg.average)

        run.log(d_loss=d_loss, g_loss=g_loss)
        if run.every(cfg.sample_every):
            run.save_image("samples", -averaged(fixed_noise))


if __name__ == "__main__":
    train()

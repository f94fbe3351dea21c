"""Proximal policy optimisation (Schulman et al., 2017) on gymnasium's CartPole-v1.

pip install -e ".[rl]" && python examples/ppo.py        under a minute on a CPU

A step of the run is one rollout and its update. There is no dataset. Under torchrun, each process
has environments of its own, and a checkpoint keeps them all.
"""

from utils import experiment  # isort: skip  (first, so that torch is loaded only once)

from collections import deque
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from utils.base.errors import UserError
from utils.run import Run
from utils.training.distributed import gather, get_rank
from utils.training.parallel import parallelize
from utils.training.schedules import warmup_and_decay


class CartPoles:
    """Environments side by side. One that has ended spends its next step on starting again."""

    def __init__(self, count: int, seed: int) -> None:
        try:
            import gymnasium
        except ImportError as error:
            raise UserError('this example needs gymnasium: pip install -e ".[rl]"') from error
        self.envs: Any = gymnasium.make_vec("CartPole-v1", count, "vector_entry_point")
        self.envs.reset(seed=seed)
        self.returns: deque[float] = deque(maxlen=100)  # of the latest episodes

    def observe(self) -> Tensor:
        return torch.tensor(self.envs.state.T, dtype=torch.float32)

    def step(self, actions: Tensor) -> tuple[Tensor, ...]:
        """The rewards, which poles fell, and which environments only started again."""
        restarted = self.envs.prev_done
        _, rewards, fell, timed_out, _ = self.envs.step(actions.cpu().numpy())
        self.returns.extend(self.envs.steps[fell | timed_out].tolist())  # a point for each step
        return tuple(torch.tensor(x, dtype=torch.float32) for x in (rewards, fell, restarted))

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self.envs, name) for name in ("state", "steps", "prev_done")}
        return parts | {"random": self.envs.np_random.bit_generator.state, "returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.envs.np_random.bit_generator.state = state.pop("random")
        self.returns = state.pop("returns")
        vars(self.envs).update(state)


def _network(outputs: int) -> nn.Module:
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = _network(2)
        self.critic = _network(1)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's log-probability, and the value, which can reach 100."""
        return self.actor(observations).log_softmax(-1), 10 * self.critic(observations)[..., 0]


@torch.no_grad()
def roll_out(cfg: DictConfig, agent: Agent, poles: CartPoles, device: torch.device) -> list[Tensor]:
    """Observations, actions, their log-probabilities, advantages and returns."""
    steps = []
    for _ in range(cfg.rollout):
        observation = poles.observe().to(device)
        log_probs, value = agent(observation)
        action = log_probs.exp().multinomial(1)
        outcome = (x.to(device) for x in poles.step(action[:, 0]))
        steps.append((observation, action, log_probs.gather(1, action)[:, 0], value, *outcome))
    columns = (torch.stack(column) for column in zip(*steps, strict=True))
    observations, actions, log_probs, values, rewards, fell, restarted = columns

    # An episode that only ran out of time would have gone on, so its last value still counts.
    following = torch.cat([values[1:], agent(poles.observe().to(device))[1][None]])
    surprises = (rewards + cfg.discount * following * (1 - fell) - values) * (1 - restarted)
    advantages = surprises.clone()
    fading = cfg.discount * cfg.smoothing
    for t in reversed(range(cfg.rollout - 1)):
        advantages[t] += fading * advantages[t + 1] * (1 - restarted[t])
    kept = (observations, actions, log_probs, advantages, advantages + values)
    return [column[restarted == 0] for column in kept]


@experiment(
    max_steps=488,  # updates, each from envs x rollout environment steps: 499,712 in all
    envs=16,  # in each process
    rollout=64,
    passes=4,  # over each rollout
    minibatch=256,
    lr=1e-3,  # falls to 0
    discount=0.99,
    smoothing=0.95,  # lambda of the generalised advantage estimate
    clip=0.2,
    log_every=10,
    best={"metric": "return"},
)
def train(cfg: DictConfig, run: Run) -> None:
    poles = CartPoles(cfg.envs, seed=1000 * cfg.seed + get_rank())
    agent = Agent().to(run.device)
    net = parallelize(agent, run.device, "ddp")  # `agent` itself, on one process
    optimizer = torch.optim.Adam(agent.parameters(), cfg.lr, eps=1e-5)
    scheduler = warmup_and_decay(optimizer, cfg.max_steps, "linear")
    minibatches = max(1, cfg.envs * cfg.rollout // cfg.minibatch)

    state = {"agent": agent, "optimizer": optimizer, "scheduler": scheduler, "poles": poles}
    for _ in run.steps(cfg.max_steps, **state):
        observations, actions, old_log_probs, advantages, returns = roll_out(
            cfg, agent, poles, run.device
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(cfg.passes):
            for rows in torch.randperm(len(actions)).tensor_split(minibatches):
                log_probs, values = net(observations[rows])
                ratio = (log_probs.gather(1, actions[rows])[:, 0] - old_log_probs[rows]).exp()
                clipped = ratio.clamp(1 - cfg.clip, 1 + cfg.clip)
                policy_loss = -torch.min(
                    ratio * advantages[rows], clipped * advantages[rows]
                ).mean()
                value_loss = ((values - returns[rows]) / 10).square().mean()
                (policy_loss + value_loss).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                run.log(policy_loss=policy_loss, value_loss=value_loss)
        scheduler.step()
        if run.every(20):
            run.report("val", {"return": np.concatenate(gather(list(poles.returns))).mean()})


if __name__ == "__main__":
    train()

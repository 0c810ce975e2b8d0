"""Four agents of torchrl learn to steer a point to the origin, on experience that they collect as they train."""

from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import torch
from running import BATCHES
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.optim import Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchrl import modules, objectives
from torchrl.data import Bounded, Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase, ExplorationType, StepCounter, TransformedEnv, set_exploration_type
from torchrl.objectives.value import GAE

from .recipe import each_step

WORLDS, HORIZON, ROWS, GAMMA = 32, 8, 64, 0.9
MOVES = torch.tensor([[0.0, 0.0], [1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])


class Plane(EnvBase):
    """Many points at once. A step costs the distance that is left."""

    def __init__(self, discrete: bool) -> None:
        super().__init__(batch_size=[WORLDS])
        self.discrete = discrete
        self.observation_spec = Composite(observation=Unbounded((WORLDS, 2)), shape=[WORLDS])
        self.action_spec = Categorical(len(MOVES), (WORLDS,)) if discrete else Bounded(-1, 1, (WORLDS, 2))
        self.reward_spec = Unbounded((WORLDS, 1))

    def _reset(self, state: TensorDict | None, **_: Any) -> TensorDict:
        return TensorDict({"observation": 2 * torch.rand(WORLDS, 2) - 1}, [WORLDS])

    def _step(self, state: TensorDict) -> TensorDict:
        place = state["observation"] + 0.25 * (MOVES[state["action"]] if self.discrete else state["action"])
        done = torch.zeros(WORLDS, 1, dtype=torch.bool)
        return TensorDict({"observation": place, "reward": -place.norm(dim=-1, keepdim=True), "done": done}, [WORLDS])

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's global generator."""


class Stream(IterableDataset[TensorDict]):
    def __init__(self, batches: Callable[[], Iterator[TensorDict]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[TensorDict]:
        return self.batches()


def network(inputs: int, outputs: int) -> nn.Module:
    return modules.MLP(inputs, outputs, num_cells=[32, 32], activation_class=nn.ReLU)


def gaussian_actor(spec: Bounded) -> modules.ProbabilisticActor:
    shape = TensorDictModule(nn.Sequential(network(2, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        shape,
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )


def action_critic() -> modules.ValueOperator:
    return modules.ValueOperator(network(4, 1), in_keys=["observation", "action"])


class Agent(L.LightningModule):
    """By default off-policy: it adds episodes to a replay buffer every fifth batch."""

    clip: float | None = None
    inference_mode = True
    actor: nn.Module

    def __init__(self, discrete: bool = False) -> None:
        super().__init__()
        self.env = TransformedEnv(Plane(discrete), StepCounter(HORIZON))
        self.replay = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=ROWS)

    def explore(self, state: TensorDict) -> TensorDict:
        return self.actor(state)

    def episodes(self) -> TensorDict:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            return self.env.rollout(HORIZON, self.explore)

    def experience(self) -> Iterator[TensorDict]:
        while True:
            self.replay.extend(self.episodes().reshape(-1))
            for _ in range(5):
                yield self.replay.sample()

    def train_dataloader(self) -> DataLoader[TensorDict]:
        return DataLoader(Stream(self.experience), batch_size=None, collate_fn=lambda batch: batch)

    def val_dataloader(self) -> DataLoader[int]:
        return DataLoader(range(2))

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            rewards = self.env.rollout(HORIZON, self.actor)["next", "reward"]
        self.log("val_return", rewards.sum(1).mean(), batch_size=WORLDS)


class DQN(Agent):
    clip = 10.0

    def __init__(self) -> None:
        super().__init__(discrete=True)
        spec = self.env.action_spec_unbatched
        self.actor = modules.QValueActor(network(2, len(MOVES)), in_keys=["observation"], spec=spec)
        self.greedy = modules.EGreedyModule(self.env.action_spec, annealing_num_steps=BATCHES)
        self.objective = objectives.DQNLoss(self.actor, action_space="categorical", double_dqn=True)
        self.objective.make_value_estimator(gamma=GAMMA)
        self.targets = objectives.HardUpdate(self.objective, value_network_update_interval=15)

    def explore(self, state: TensorDict) -> TensorDict:
        return self.greedy(self.actor(state))

    def training_step(self, batch: TensorDict, batch_idx: int) -> Tensor:
        loss = self.objective(batch)["loss"]
        self.log("train_loss", loss, batch_size=ROWS)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.targets.step()
        self.greedy.step()

    def configure_optimizers(self) -> Any:
        optimizer = Adam(self.objective.parameters(), 5e-3)
        return each_step(optimizer, lr_scheduler.LinearLR(optimizer, 1.0, 0.3, BATCHES))


class PPO(Agent):
    clip = 1.0

    def __init__(self) -> None:
        super().__init__()
        self.actor = gaussian_actor(self.env.action_spec)
        critic = modules.ValueOperator(network(2, 1), in_keys=["observation"])
        self.advantage = GAE(gamma=GAMMA, lmbda=0.95, value_network=critic, average_gae=True)
        self.objective = objectives.ClipPPOLoss(self.actor, critic, entropy_coeff=1e-3)

    def experience(self) -> Iterator[TensorDict]:
        while True:
            with torch.no_grad():
                steps = self.advantage(self.episodes()).reshape(-1)
            for _ in range(2):
                yield from steps[torch.randperm(len(steps))].split(ROWS)

    def training_step(self, batch: TensorDict, batch_idx: int) -> Tensor:
        terms = self.objective(batch).select("loss_objective", "loss_critic", "loss_entropy")
        self.log_dict(terms.to_dict(), batch_size=ROWS)
        return sum(terms.values())

    def configure_optimizers(self) -> Any:
        optimizer = Adam(self.objective.parameters(), 3e-3)
        return each_step(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, BATCHES))


class SAC(Agent):
    """One backward pass for the actor, the twin critics and the temperature, with an optimizer each."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.actor = gaussian_actor(self.env.action_spec)
        self.objective = objectives.SACLoss(self.actor, action_critic(), alpha_init=0.1, target_entropy=-2.0)
        self.objective.make_value_estimator(gamma=GAMMA)
        self.targets = objectives.SoftUpdate(self.objective, tau=0.05)

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        terms = self.objective(batch).select("loss_actor", "loss_qvalue", "loss_alpha")
        self.manual_backward(sum(terms.values()))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.targets.step()
        self.log_dict(terms.to_dict(), batch_size=ROWS)

    def configure_optimizers(self) -> list[Adam]:
        return [
            Adam(self.objective.actor_network_params.flatten_keys().values(), 3e-3),
            Adam(self.objective.qvalue_network_params.flatten_keys().values(), 5e-3),
            Adam([self.objective.log_alpha], 3e-3),
        ]


class TD3(Agent):
    """The actor and the target networks move at every second batch."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        spec = self.env.action_spec_unbatched
        self.actor = TensorDictSequential(
            TensorDictModule(network(2, 2), ["observation"], ["raw"]), modules.TanhModule(["raw"], ["action"])
        )
        self.noise = modules.AdditiveGaussianModule(self.env.action_spec, std=0.4, annealing_num_steps=BATCHES)
        self.objective = objectives.TD3Loss(self.actor, action_critic(), action_spec=spec)
        self.objective.make_value_estimator(gamma=GAMMA)
        self.targets = objectives.SoftUpdate(self.objective, tau=0.1)
        self.updates = 0

    def explore(self, state: TensorDict) -> TensorDict:
        return self.noise(self.actor(state))

    def descend(self, optimizer: Any, name: str, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, batch_size=ROWS)

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        for_actor, for_critics = self.optimizers()
        self.descend(for_critics, "loss_qvalue", self.objective.value_loss(batch)[0])
        self.updates += 1
        if self.updates % 2 == 0:
            self.descend(for_actor, "loss_actor", self.objective.actor_loss(batch)[0])
            self.targets.step()
        self.noise.step()

    def configure_optimizers(self) -> list[Adam]:
        return [
            Adam(self.objective.actor_network_params.flatten_keys().values(), 2e-3),
            Adam(self.objective.qvalue_network_params.flatten_keys().values(), 5e-3),
        ]


RECIPES: dict[str, Callable[[], Agent]] = {
    "torchrl/dqn": DQN,
    "torchrl/ppo": PPO,
    "torchrl/sac": SAC,
    "torchrl/td3": TD3,
}

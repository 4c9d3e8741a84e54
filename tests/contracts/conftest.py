"""Every implementation of Engine, Learner and Transport. A new one joins all the contract tests by a line here."""

import copy
from dataclasses import dataclass

import pytest

from rollwright.engines.builtin.transport import CopiedWeights, SharedWeights
from rollwright.models.fast_path import choose_policy
from rollwright.models.views import frozen_copy
from rollwright.protocols import Engine, Learner, Transport
from tests import tiny


@dataclass
class Stack:
    engine: Engine
    learner: Learner
    transport: Transport
    initial: object
    """A copy of the model as it was at the start."""


def embedded(model, device):
    initial, policy = copy.deepcopy(model), choose_policy(model)
    engine = tiny.make_engine(policy, device, max_running=4)
    return Stack(engine, tiny.make_learner(policy, device, optim={"lr": 0.02}), SharedWeights(engine), initial)


def copied(model, device):
    initial, policy = copy.deepcopy(model), choose_policy(model)
    engine = tiny.make_engine(served := frozen_copy(policy), device, max_running=4)
    learner = tiny.make_learner(policy, device, optim={"lr": 0.02})
    return Stack(engine, learner, CopiedWeights(engine, policy, served, device), initial)


STACKS = {
    "copied-hybrid-experts": lambda device: copied(tiny.make_model("qwen3_5_moe"), device),
    "embedded-tied": lambda device: embedded(tiny.make_model("llama"), device),
    "embedded-untied": lambda device: embedded(tiny.make_model("qwen2"), device),
    "embedded-slow-path": lambda device: embedded(tiny.make_model("lfm2"), device),
}


@pytest.fixture(params=STACKS)
def make_stack(request, device):
    return lambda: STACKS[request.param](device)


@pytest.fixture
def stack(make_stack):
    return make_stack()

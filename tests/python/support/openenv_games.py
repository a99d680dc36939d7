"""Environments as OpenEnv's users write them. As a program, this serves `Walk` with OpenEnv's
defaults on the socket whose descriptor it gets."""

import socket
import sys
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import MCPEnvironment, create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic import field_validator
from pydantic_core import PydanticCustomError


class Move(Action):
    by: Literal[1, 2, 3]

    @field_validator("by")
    @classmethod
    def _is_short(cls, by):
        if by == 3:
            raise PydanticCustomError("far", "too far")
        return by


class Place(Observation):
    at: int


class Walk(Environment[Move, Place, State]):
    def __init__(self, moves=2):
        super().__init__()
        self._moves, self._state = moves, State()

    def reset(self, seed=None, episode_id=None, start=0):
        self._at, self._state = start, State(episode_id=episode_id)
        return Place(at=start, metadata={"secret": 42})

    def step(self, action, timeout_s=None, **kwargs):
        self._at += action.by
        self._state.step_count += 1
        return Place(at=self._at, reward=action.by, done=self._state.step_count == self._moves)

    @property
    def state(self):
        return self._state


class Adder(MCPEnvironment):
    def __init__(self):
        server = FastMCP("adder")

        @server.tool
        def add(a: int) -> int:
            """Adds one."""
            return a + 1

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation()

    async def step_async(self, action, timeout_s=None, **kwargs):
        observation = await super().step_async(action, timeout_s, **kwargs)
        observation.reward = getattr(action, "arguments", {}).get("a")
        return observation

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise TypeError(action)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    config = uvicorn.Config(create_app(Walk, Move, Place), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])

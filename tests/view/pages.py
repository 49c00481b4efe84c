"""Batches to look at, and reading a page back without a browser."""

import base64
import io
import json

import numpy as np
from bs4 import BeautifulSoup
from gymnasium.spaces import Box, Dict, Discrete
from PIL import Image

from tests.text.parts import Dice, play
from trajkit.testing import make_env_spec, make_trajectory_batch

MARKUP = '</script></template><!--<img src="x.png" onerror="alert(1)"><b id="loud">&amp;{{ 7*7 }}'


def make_batch(lengths=None, endings="terminal", **options):
    """With two numbers for an observation, and no infos but those that are given."""
    spec = make_env_spec(Box(-1, 1, (2,)), Discrete(3))
    options = {"env_infos": {}, "agent_infos": {}, **options}
    return make_trajectory_batch(lengths, endings, spec, **options)


def filmed(length=5):
    """One episode. Frame t is at the level 40 + t from the top, and at 200 - t from the wrist."""
    frames = np.arange(length + 1, dtype=np.uint8)[:, None, None, None] + np.zeros((8, 8, 3), "u1")
    seen = {"top": 40 + frames, "wrist": 200 - frames}
    space = Dict({name: Box(0, 255, (8, 8, 3), np.uint8) for name in seen})
    return make_trajectory_batch(
        env_spec=make_env_spec(space, Discrete(3)),
        rewards=[list(range(0, 10 * length, 10))],
        observations={name: each[:-1] for name, each in seen.items()},
        last_observations={name: each[-1:] for name, each in seen.items()},
    )


class Loud(Dice):
    """Two turns, with markup wherever an env can put text. The second observation is empty."""

    def reset(self, *, seed):
        return MARKUP, {"task_name": MARKUP, MARKUP: MARKUP}

    def step(self, action):
        self.n_steps += 1
        return MARKUP * (self.n_steps - 1), 1.0, self.n_steps == 2, False, {MARKUP: MARKUP}


def loud_batch():
    return play(Loud, tasks="a", group_size=2)


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


class Read:
    """`table` has a list for each column, and `episodes` the template of each shown one's row."""

    def __init__(self, path):
        with open(path, encoding="utf-8") as file:
            self.soup = BeautifulSoup(file, "html.parser", string_containers={})
        self.header = self.soup.header.get_text(" ")
        self.table = {
            name: [labels[each] if labels and each is not None else each for each in values]
            for name, values, labels in json.loads(self.soup.find(id="columns").string)
        }
        self.episodes = {int(each["id"][4:]): each for each in self.soup("template")}

    def shown(self):
        return {n: why for n, why in zip(self.table["episode"], self.table["shown"]) if why}

    def frames(self, row):
        """For each camera, its frames."""
        cameras = json.loads(self.episodes[row].script.string)[4]
        return {name: list(map(pixels, images)) for name, _, images, *_ in cameras}

"""A user-defined text environment with no `Transcript`. Each site stores its items in other locations."""

import string

import gymnasium as gym

SITES = {
    "farm": {"hay": "barn", "egg": "coop"},
    "port": {"rope": "dock", "fish": "boat"},
    "mine": {"coal": "shaft", "lamp": "hut"},
    "camp": {"map": "tent", "wood": "fire"},
}
LOCATIONS = [location for items in SITES.values() for location in items.values()]
CORPUS = [
    f"{site}. fetch {item}\ngo {location}\t you see {item}\ntake {item}\t done nothing ?go ?take"
    for site, items in SITES.items()
    for item, location in items.items()
]
ID = "errands:Errands-v0"


class Errands(gym.Env):
    """Go to the location of the requested item, then take it."""

    observation_space = gym.spaces.Text(100, charset=string.printable)
    action_space = gym.spaces.Text(100, charset=string.printable)

    def __init__(self, sites=tuple(SITES)):
        self.tasks = [(site, item) for site in sites for item in SITES[site]]
        self.task_ids = [item for _, item in self.tasks]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.site, self.item = self.tasks[(seed or 0) % len(self.tasks)]
        self.is_item_visible = False
        return f"{self.site}. fetch {self.item}", self._get_info()

    def step(self, action):
        won = self.is_item_visible and action == f"take {self.item}"
        self.is_item_visible = action == f"go {SITES[self.site][self.item]}"
        observation = "done" if won else f"you see {self.item}" if self.is_item_visible else "nothing"
        return observation, float(won), won, False, self._get_info(won)

    def expert_action(self):
        return f"take {self.item}" if self.is_item_visible else f"go {SITES[self.site][self.item]}"

    def _get_info(self, won=False):
        commands = [f"go {location}" for location in LOCATIONS]
        if self.is_item_visible:
            commands.append(f"take {self.item}")
        return {"admissible_commands": commands, "task_type": self.site, "won": won}


gym.register("Errands-v0", "errands:Errands", max_episode_steps=4)

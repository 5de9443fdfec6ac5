"""A recipe's rule for which episodes are won."""

from typing import Self

from pydantic import model_validator

from wormi_ray.config.base import BaseConfig


class SuccessRule(BaseConfig):
    """An episode is won if every stated condition holds at its last step."""

    return_above: float | None = None
    """The sum of the episode's rewards must exceed this value. `null` sets no condition."""
    terminated: bool | None = None
    """The episode must end by termination (`true`), or by truncation alone (`false`). `null` sets no
    condition."""

    @model_validator(mode="after")
    def _check_has_condition(self) -> Self:
        if self.return_above is None and self.terminated is None:
            raise ValueError("no condition is set: expected return_above, terminated, or both")
        return self

    def is_satisfied(self, episode_return: float, terminated: bool) -> bool:
        """Return whether an episode that ended with `episode_return` and `terminated` is won."""
        has_return = self.return_above is None or episode_return > self.return_above
        return has_return and self.terminated in (None, terminated)

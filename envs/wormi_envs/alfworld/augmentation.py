"""Data augmentation with synthetic tasks and appliances, so that a model generalizes to new receptacle names.

The words are model-written. None is about temperature or names a receptacle of the game, so heating, cooling
and their appliances stay unseen.
"""

import random
from collections.abc import Mapping

from wormi_envs.alfworld.tasks import TREATMENTS, Task

_SKIP_PROBABILITY = 0.25
_DISTRACTOR_COUNT = 3
_SYNTHETIC_TASKS_TEXT = """
    dry dry clothesline, washed wash laundry, pressed iron ironingboard, sharp sharpen grindstone,
    charged charge outlet, printed print printer, digital scan scanner, colorful paint easel,
    weighed weigh scale, wet soak bucket, full fill faucet, empty drain sewer, shredded shred shredder,
    mixed blend mixer, ground grind mill, short cut sawhorse, chopped chop cuttingboard, flat flatten roller,
    fixed repair workbench, sewn sew sewingmachine, woven weave loom, forged hammer anvil,
    shiny polish buffer, smooth sand lathe, signed sign lectern, sent mail postbox, wrapped wrap giftbox,
    secure lock vault, round inflate pump, moist water sprinkler, buried plant flowerpot,
    duplicate copy photocopier, filmed film camera, loud amplify speaker, tuned tune piano,
    rinsed rinse shower, spotless scrub dishwasher, tidy dust vacuum, fresh air window, bright light lantern,
    bent bend vise, hollow drill drillpress, sticky glue gluegun, blue dye vat, large magnify microscope,
    paid pay register, sterile disinfect autoclave, juicy squeeze juicer, small crush compactor,
    dizzy spin centrifuge, measured measure ruler, pure filter sieve, strained strain colander,
    marked label labeler, long stretch rack, soft soften kneader, dark darken darkroom, quiet mute console,
    salty season shaker, sweet sweeten sugarbowl
"""
SYNTHETIC_TASKS = [task.split() for task in _SYNTHETIC_TASKS_TEXT.split(",")]
"""The resulting state, the verb and the appliance of each synthetic task."""


def sample_substitutions(instruction: str, things: Mapping[str, str], rng: random.Random) -> dict[str, str]:
    """Sample phrase substitutions that replace cleaning with a synthetic task.

    The appliances of other synthetic tasks replace a few receptacles in `things` as distractors, so that
    novelty alone doesn't identify the correct appliance.
    """
    # Human instructions use synonyms of "clean", which would remain while the commands changed.
    if not Task.from_instruction(instruction.lower()) or rng.random() < _SKIP_PROBABILITY:
        return {}
    receptacles = sorted(name for name, category in things.items() if category == "receptacle")
    replaced = rng.sample(receptacles, min(_DISTRACTOR_COUNT, len(receptacles)))
    (state, verb, appliance), *other_tasks = rng.sample(SYNTHETIC_TASKS, 1 + len(replaced))
    distractors = {name: distractor for name, (_, _, distractor) in zip(replaced, other_tasks, strict=True)}
    return {"a clean": f"a {state}", "clean": verb, TREATMENTS["clean"].appliance: appliance} | distractors

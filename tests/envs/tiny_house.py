"""A small synthetic VirtualHome data root: three scenes of four rooms."""

import json
from pathlib import Path

ROOMS = ["kitchen", "livingroom", "bedroom", "bathroom"]
SEEN_SCENES = [0, 1]
UNSEEN_SCENES = [2]

CUPBOARD = (["CAN_OPEN", "CONTAINERS"], ["CLOSED"])
SURFACE = (["SURFACES"], [])
DEVICE = (["HAS_SWITCH"], ["OFF"])
PORTABLE = (["GRABBABLE", "MOVABLE"], [])

# Name, (properties, states), and room.
FURNITURE = [
    ("fridge", CUPBOARD, "kitchen"),
    ("kitchentable", SURFACE, "kitchen"),
    ("microwave", (["CAN_OPEN", "CONTAINERS", "HAS_SWITCH"], ["CLOSED", "OFF"]), "kitchen"),
    ("sofa", SURFACE, "livingroom"),
    ("tv", DEVICE, "livingroom"),
    ("bookshelf", (["SURFACES", "CONTAINERS"], []), "livingroom"),
    ("bed", SURFACE, "bedroom"),
    ("closet", CUPBOARD, "bedroom"),
    ("faucet", DEVICE, "bathroom"),
    ("floor", SURFACE, "bathroom"),
]
# Name, (properties, states), and location in each scene.
SMALL_OBJECTS = [
    ("apple", PORTABLE, ["ON kitchentable", "ON bed", "ON kitchentable"]),
    ("milk", PORTABLE, ["INSIDE fridge", "ON kitchentable", "INSIDE fridge"]),
    ("book", PORTABLE, ["ON bed", "INSIDE bookshelf", "ON kitchentable"]),
    ("book", PORTABLE, ["ON sofa", "ON sofa", "ON sofa"]),
    ("plate", (["GRABBABLE", "SURFACES"], []), ["ON kitchentable", "ON kitchentable", "ON bed"]),
    ("cupcake", PORTABLE, ["ON plate", "ON plate", "ON plate"]),
    ("box", (["GRABBABLE", "CAN_OPEN", "CONTAINERS"], ["CLOSED"]), ["ON bed", "ON sofa", "ON bed"]),
    ("ring", PORTABLE, ["INSIDE box", "INSIDE box", "INSIDE box"]),
    ("towel", PORTABLE, ["ON floor", "INSIDE closet", "ON floor"]),
]
# Instruction, goal, and whether it is seen.
TASKS = [
    ("Turn on tv", "tv is on", True),
    ("Open fridge", "fridge is open", True),
    ("Put apple on sofa", "apple on sofa", True),
    ("Put milk on bed", "milk on bed", True),
    ("Place apple in fridge", "apple inside fridge", True),
    ("Place book in bookshelf", "book inside bookshelf", True),
    ("Turn on faucet", "faucet is on", False),
    ("Open closet", "closet is open", False),
    ("Put cupcake on sofa", "cupcake on sofa", False),
    ("Place towel in closet", "towel inside closet", False),
    ("Put ring on bed", "ring on bed", False),
]


def build_tiny_graph(scene: int = 0) -> dict:
    nodes = []
    edges = []
    ids = {}
    room_by_name = {}

    def add_node(name, category, properties, states):
        ids[name] = len(nodes) + 1
        nodes.append(
            {"id": ids[name], "class_name": name, "category": category}
            | {"properties": properties, "states": states}
        )

    def add_edge(name, relation, target):
        edges.append({"from_id": ids[name], "relation_type": relation, "to_id": ids[target]})

    for room in ROOMS:
        add_node(room, "Rooms", [], [])
    for name, attributes, room in FURNITURE:
        add_node(name, "Furniture", *attributes)
        add_edge(name, "INSIDE", room)
        room_by_name[name] = room
    for name, attributes, locations in SMALL_OBJECTS:
        relation, parent = locations[scene].split()
        add_node(name, "Props", *attributes)
        add_edge(name, relation, parent)
        add_edge(name, "INSIDE", room_by_name[parent])
        room_by_name[name] = room_by_name[parent]
    return {"nodes": nodes, "edges": edges}


def write_tiny_house(root: Path) -> Path:
    """Write `scenes/` and `tasks.json` under `root`, and return it, for `scenes=` or VIRTUALHOME_DATA."""
    (root / "scenes").mkdir(parents=True, exist_ok=True)
    for scene in SEEN_SCENES + UNSEEN_SCENES:
        (root / "scenes" / f"{scene}.json").write_text(json.dumps(build_tiny_graph(scene)))
    tasks = [{"instruction": text, "goal": [goal.split()], "seen": seen} for text, goal, seen in TASKS]
    task_list = {"tasks": tasks, "seen_scenes": SEEN_SCENES, "unseen_scenes": UNSEEN_SCENES}
    (root / "tasks.json").write_text(json.dumps(task_list))
    return root

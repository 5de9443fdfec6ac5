"""URLs of the public datasets, and the expected SHA-256 digest of each file."""

ALFWORLD_RELEASES_URL = "https://github.com/alfworld/alfworld/releases/download"
ALFWORLD_ARCHIVE_DIGESTS = {
    "0.4.0/json_2.1.2_tw-pddl.zip": "eea90499df27b9cb3147d1d1927264146d38194b575e25f70a82875545742dcb",
    "0.2.2/json_2.1.1_json.zip": "25171f16e20ad7b048c47275c45b0babf3aa1cbab29cec97387922350a9844bc",
}
ALFWORLD_GAME_COUNTS = {"train": 3553, "valid_seen": 140, "valid_unseen": 134}

_RAW_URL = "https://raw.githubusercontent.com"

TASKS_URL = f"{_RAW_URL}/yangziyu-620/wormi-re/8644e614cf2b7389d4202de259dfcbf519ef3420/tools/tmow_const.py"
# The digest of the converted tasks.json, not of the Python module at TASKS_URL.
TASKS_DIGEST = "86356722de060596f905e95c30d0145ba5f5cfa4203eee4cf64569caa8e1576c"

RESOURCES_URL = (
    f"{_RAW_URL}/xavierpuigf/virtualhome/58970fd80951c2eaa1af713e0917d1a105353ad8/virtualhome/resources"
)
RESOURCE_DIGESTS = {
    "class_name_equivalence.json": "41db21139e59003bcd53e170cac6b45d5ac792f59d6272ecbaf8c23337c61a3f",
    "object_script_placing.json": "9b625263a67bae8c23ff20ee4c04430fd324a495f55e378c013e73baf2efa67e",
    "object_states.json": "c517dca88abe741d7dfcb2ff1cc05f21d5e24d0f80b184a954e505e6a15e7807",
    "properties_data.json": "d0ce21fdeb9d48839aa2c887c48c524b37677b8f8d8337e799632a66b1f738a4",
    "properties_data_all.json": "40e120a1bc02524390111e4182340e361022eb551069708ac9c618d402958721",
    "properties_data_unity.json": "029d3ea44a4634f19ec513c96a731032984b08a239237692aa481b5b409ebece",
}

SCENES_URL = f"{_RAW_URL}/HPCL-EI/BTGym/574cd0df99de3838774916d2bc7ab7c59264ba5b/test/env_graphs_json"
SCENE_DIGESTS = {
    0: "6f5106eba76b919a64fe08bc5c9906645203c63127dab242fa40816f4ebf1d4d",
    1: "cbe3007ba570ee7c7746e3ef3861d16f44c30b5fd5ecad4dffd734f9f9bca5d9",
    2: "f4b046f86b9ee51be93ab3a521a0206aabb946d5e99b17af97500ee514fcb57c",
    3: "16abc8aef92b6bd244adc50714a92de907deb69b7a28edc7fa6a65d1875ca1ca",
    4: "c2f41cacef0c5b9be5b66638052906aa2b1115b310dcd22f15737d8f4ac65fe3",
    5: "852e5d483f72e17d93c99d5c65cf77f33b16921056e2a15f6104f83e4199b643",
    6: "94122068d2039740538e922376b797e67c64b2c0ae8e3d74e8ee419181669da3",
    7: "cc0e50a91eecdce1c06ab19421ad9165252e741abff18e81a53f91375f92b9d4",
    8: "4d899f8e36db51c7e5637d5138cae6bbfa2e8c61af16a938c2faa7cea034979c",
    9: "3a3171891e80457f9f78b5efe321d0ac509e4bb896c29c6222a963486eef2a93",
    10: "57e940597061cefb6c05bcb5299a9ea0579b06f355c797cef47ad5de25c4758a",
    11: "4695e35554c458c6d5633849732e708f291478e778b6235ef5fd94ef4f95f54a",
    12: "53f9a6409e9d24385cd69d55e73d3d341ecdabd65bbfd723ca595297fc3e1f81",
    13: "996d5967471adf1ab5827204dae07d99487aabba0b883a9728d36cd9c5475c61",
    14: "be28c6bd6f471c24fb4b753ff8db33fffd0eb24e1b1f061f649553bdea0fdd50",
    15: "44f6d74192cbb4eb86fd54df180554f9eeda7b4d1ee76f83ce26a3b615942b92",
    16: "66b1487d1de6d2450c8dcf4fa5767661f7c13a0f58ad0a838736867a5c32050e",
    17: "f6af72a584206612d85253369b5bddfa323897e3b98e6b3eb0caf211a9f0a71e",
    18: "c28d0ceb2005ee556bb73bd5e9dcc2b4524094a177b26d9fd73721c00ab80cb9",
    19: "cb45e3a584a0b1c36cc4d5e91a15a6a6408affb325d725bf059b940354eccd93",
    20: "9fff26ec4e0db8ef04dfbdb48d32558a1ccb16940881a1b11b53b3770c5ac684",
    21: "fe4da1a042bc0faf04b0a93d466bce0fea2e83b6e788702f470c82318ebb0309",
    22: "196423e297e8364793e756fdb28a3e86f18599773f611f0e832f4cc4689bcde8",
    23: "929e104e48792917990258cfcd8b45c52dc517503990c1983890e9ccd2798ed2",
    24: "0e8975dbd871414ddaa52a54fd23fa3d5f17d008b3673b2ad663bc29efa24524",
    25: "a3b7fadcd09e8ca4cf1755e337e59d3aa997388b1662ac46210aef6bb1e5bdb1",
    26: "3d5da8326e482a9b937dfba104edafeb0453a1b5aa8b68914fc2555a39004813",
    27: "86fd36c15add34ef233246ad26c5bc39d45ab812026e82a8a46293b61ff9d0b7",
    28: "1549e44ffb0f6b5073974f357fa5ee247d1d3472abdfac033b9ff427b7d344a7",
    29: "45639c6fe821c84be639fbafa44f77f552892a66b87302c1529b1e2118efbc63",
    30: "1ec04544e909949a21292867905bbe383e6febcd825bcbc472c7cdf5bab27842",
    31: "a387c07c2c648b32d65b1902561481e44b1510729b542b47253bdd64a917fc69",
    32: "b2dca55c65e48814a5e39d758a575c0e7115c3a2a2a6d0f1bb8a818314e0e4be",
    33: "57039ebf6d27ebe3848c6d2a167a3cf5e10dc533b98b0269bda72320ad2ac929",
    34: "cd06625ad464cfc7685b329d2e37992012911d3758b2aafff5dd075d4817c528",
    35: "b1577c5b1750ea5767827a0d241d410adadcc431de05a58c82bde5cca44e02ea",
}

SUPERTUXKART_URL = (
    "https://github.com/supertuxkart/stk-code/releases/download/1.5/SuperTuxKart-1.5-src.tar.gz"
)
SUPERTUXKART_DIGEST = "33cf8841e4ff4082d80b9248014295bbbea61d14683e86dff100e3ab8f7b27cb"

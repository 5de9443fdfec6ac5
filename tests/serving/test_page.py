"""The server's web page, in a browser."""

import json

import gymnasium as gym
import pytest
from playwright.sync_api import expect

import wormi_ray
from errands import ID


@pytest.fixture
def page(browser, server):
    page = browser.new_page()
    requested_urls = []
    errors = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda message: "401" in message.text or errors.append(message.text))
    expect.set_options(timeout=60_000)
    page.goto(server.url)
    page.get_by_label("Token").fill(server.token)
    page.get_by_role("button", name="Open").click()
    yield page
    page.close()
    assert errors == [] and all(url.startswith((server.url, "data:")) for url in requested_urls)


def test_page_replays_text_episode_when_a_world_model_is_excluded(page, implanting_run):
    env = gym.make(ID)
    policy = wormi_ray.load(implanting_run).policy(exclude=["farm"])
    won = False
    truncated = False
    observation, info = env.reset(seed=0)
    while not (won or truncated):
        observation, _, won, truncated, info = env.step(policy(observation, info))

    page.get_by_role("button", name="Play").click()
    expect(page.locator("#transcript b")).to_have_text(["> go barn", "> take hay"])
    expect(page.locator("#plays li")).to_have_text(["All on: won, 2 steps, return 1.0."])
    expect(page.locator("#library .retrieved").first).to_contain_text("farm")
    page.get_by_label("farm").uncheck()
    expect(page.locator("#plays li").last).to_contain_text(f"Without farm: {'won' if won else 'lost'}")
    expect(page.locator("#transcript b")).to_have_text(
        [f"> {decision.action}" for decision in policy.decisions]
    )
    expect(page.locator("#library .retrieved th")).to_have_text(["mine", "port"])


def test_page_shows_no_result_when_the_episode_has_no_signal(page):
    step = {"observation": "start", "action": "wait", "world_models": [], "return": 1}
    body = f"{json.dumps(step)}\n{json.dumps({'won': None, 'observation': 'end'})}\n"
    page.route("**/watch", lambda route: route.fulfill(body=body))
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#plays li")).to_have_text(["All on: ended, 1 steps, return 1.0."])


def test_page_shows_real_and_predicted_frames(page):
    page.get_by_label("Agent").select_option("trails")
    page.get_by_label("Split").select_option("desert")
    page.get_by_role("button", name="Play").click()
    expect(page.locator("#plays li")).to_contain_text("All on: won")
    page.get_by_label("Step").fill("13")
    expect(page.locator("#ahead")).to_have_text("4 steps ahead")
    expect(page.locator("#library .retrieved", has_text="100%")).to_contain_text("desert")
    expect(page.locator("#real")).to_have_js_property("naturalWidth", 32)
    expect(page.locator("#imagined")).to_have_js_property("naturalWidth", 64)

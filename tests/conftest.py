import os
import re

import pytest
from hypothesis import HealthCheck, settings

import neurobench as nb
from neurobench.registry.names import REGISTRIES

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_machine(tmp_path_factory):
    """No test sees the user's cache or settings.ini, or reaches for the network."""
    os.environ.update(XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    os.environ.update(WANDB_ERROR_REPORTING="false")
    os.chdir(tmp_path_factory.mktemp("work"))


@pytest.fixture(autouse=True)
def forget_what_was_registered():
    yield
    for registry in REGISTRIES:
        for name in registry.keys() - registry.built_in:
            del registry[name]


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    import random

    from neurobench.data.stories import story

    path, rng = tmp_path_factory.mktemp("text") / "my corpus.txt", random.Random(1)
    path.write_text("\n".join(story(rng)[0] + " Voilà, 猫!" for _ in range(60)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def tiny(text_file):
    from helpers import TINY

    return nb.Config.load("quick", TINY | {"data.source": text_file})


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """A finished run, which tests must not change."""
    return nb.train(tiny, tmp_path_factory.mktemp("finished") / "run", progress=False)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect

    from neurobench.bench.browser import chromium

    expect.set_options(timeout=20_000)
    try:
        with chromium() as started:
            yield started
    except nb.NeurobenchError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 1400}), []
    page.on("pageerror", lambda error: errors.append(error) if re.search("blob:|file:", error.stack or "") else None)
    yield page
    assert not errors and page.evaluate("window.ran") is None
    page.close()

"""Headless Chromium, and the servers whose page it opens."""

from contextlib import ExitStack
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright
from server.conftest import THINKING_TAGS, live_server
from support.chat_page import Tab
from support.skipping import tool

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# These double the time that a new window takes. The flag replaces Playwright's, whence the last three.
UNUSED = (
    "InitialWebUI,SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "MediaRouter,OptimizationHints,Translate"
)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    path = tool("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path,
            args=[*QUIET, "--disable-gpu", "--no-first-run", f"--disable-features={UNUSED}"],
        )


@pytest.fixture(scope="package")
def server(tiny_folder, adapter_dir):
    """Its queue has one place."""
    options = {"thinking_tags": THINKING_TAGS, "max_model_len": 256, "max_batch_size": 1, "max_queue": 0}
    with live_server(tiny_folder, adapters={"pirate": adapter_dir / "pirate"}, **options) as server:
        yield server


@pytest.fixture
def start(tiny_folder):
    """Starts a server for this test alone."""
    with ExitStack() as stack:
        yield lambda folder=tiny_folder, **keywords: stack.enter_context(live_server(folder, **keywords))


@pytest.fixture
def profile(browser):
    """Makes a browser profile, whose tabs share their storage. No script may fail or break the policy."""
    faults = []

    def make(**options):
        context = stack.enter_context(browser.new_context(reduced_motion="reduce", **options))
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        return partial(Tab, context)

    with ExitStack() as stack:
        yield make
    assert faults == []


@pytest.fixture
def open_tab(profile):
    return profile()


@pytest.fixture
def tab(open_tab, server):
    """A tab whose answers the test writes."""
    return open_tab(server.url, is_scripted=True)

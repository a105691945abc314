"""The widgets in real JupyterLab, driven through Chromium. `make browser-test` runs this file."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import tilery as ty
from tilery import zoo

PATIENCE_MS = 120_000
CELLS = [
    """import numpy as np, tilery as ty
h = ty.relu(ty.conv(ty.image("x", channels=3), 16, kernel=3, padding=1, name="c1"), name="features")
h = ty.conv(h, 24, kernel=3, padding=1, name="<script>window.hacked = 1</script> $x_{1}$")
graph, photo = ty.Graph(ty.conv(h, 3, kernel=1, name="y")), np.ones((1, 3, 64, 64), np.float32)
graph""",
    "ty.explore(ty.compile(graph, photo.shape), photo)",
    'report = ty.tune(graph, photo.shape, budget_s=600, records="r.jsonl")\nprint("ended", report.trials)',
    "from tilery import zoo\nzoo.resnet18()",
]
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
IS_IDLE = f"{KERNEL}?.status == 'idle'"
IS_ANY_IN_VIEW = """cells => cells.some(cell => {
    const {x, y, height} = cell.getBoundingClientRect();
    return document.elementFromPoint(x + 2, y + height / 2) == cell;
})"""
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def lab(tmp_path, unused_port, own_jupyter):
    """The address of a notebook in a new server."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    session = ty.compile(ty.Graph(ty.relu(ty.image("x", channels=3))), (1, 3, 8, 8))
    for cell, thing in zip(notebook.cells, (zoo.resnet50(), session.plan), strict=False):
        cell.outputs = [nbformat.v4.new_output("display_data", {"text/html": thing._repr_html_()})]
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, tmp_path / "tour.ipynb")
    token = secrets.token_hex()
    options = f"""--no-browser --allow-root --ip=127.0.0.1 --port={unused_port} --ServerApp.port_retries=0
        --LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate
        --LabApp.extension_manager=readonly --LabApp.expose_app_in_browser=True"""
    command = [sys.executable, "-m", "jupyterlab", *options.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"JUPYTER_TOKEN": token}) as server:
        try:
            while not is_listening(unused_port):
                assert server.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{unused_port}/lab/tree/tour.ipynb?token={token}"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def page(lab):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1300, "height": 2000}
        )
        page.set_default_timeout(PATIENCE_MS)
        outside = []
        page.route(
            re.compile(r"^https?://(?!127\.0\.0\.1:)"),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page.goto(lab)
        page.wait_for_function(IS_IDLE)
        yield page
        assert not outside


def run_cell(page, number):
    cell = page.locator(".jp-CodeCell").nth(number)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


def test_an_untrusted_notebook_folds_from_the_keyboard_and_fits_a_narrow_page(page):
    saved = page.get_by_role("img", name="graph").first
    expect(saved).to_be_visible()
    assert saved.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
    layer = page.get_by_text("layer1.0.conv3 → layer1.0.bn3")
    expect(layer).to_be_hidden()
    for block in ("layer1", "layer1.0"):
        page.locator("summary", has=page.get_by_text(block, exact=True)).press("Space")
    expect(layer).to_be_visible()

    page.get_by_text("Parameters", exact=True).click()
    page.get_by_role("cell", name="layer4.0.conv1.weight").scroll_into_view_if_needed()
    assert page.get_by_role("columnheader", name="shape").evaluate_all(IS_ANY_IN_VIEW)

    page.evaluate("jupyterapp.shell.collapseLeft()")
    page.set_viewport_size({"width": 600, "height": 2000})
    plan = page.get_by_role("img", name="memory plan")
    page.wait_for_function("image => image.getBoundingClientRect().right < 600", arg=plan.element_handle())
    assert plan.bounding_box()["height"] == 300


def test_a_saved_dashboard_reopens_as_its_plan(page):
    for number in range(2):
        dashboard = run_cell(page, number)
    expect(dashboard.get_by_role("slider")).to_be_visible()
    advice = page.get_by_text("Run this cell for the dashboard")
    expect(advice).to_be_attached()
    expect(advice).to_be_hidden()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    page.wait_for_function(IS_IDLE)
    lost = page.get_by_text("model not found")
    expect(lost).to_be_attached()
    expect(lost).to_be_hidden()
    expect(advice).to_be_visible()
    expect(page.get_by_role("img", name="memory plan")).to_be_visible()


def test_flipping_a_mode_picking_a_layer_and_stopping_a_tuning(page):
    expect(run_cell(page, 0)).to_contain_text("$x_{1}$")

    dashboard = run_cell(page, 1)
    summary = dashboard.get_by_text(re.compile(r"for \d+ buffers"))
    before = summary.inner_text()
    dashboard.get_by_role("button", name="INPUT_USER").click()
    expect(summary).not_to_have_text(before)
    assert summary.inner_text().split(" for ")[0] != before.split(" for ")[0]

    dashboard.get_by_role("slider").press("End")
    expect(dashboard.get_by_role("alert")).to_contain_text("the least that can be reached")
    expect(dashboard.locator(".tilery-stale")).to_have_css("opacity", "0.3")

    dashboard.get_by_text("Layers", exact=True).click()
    expect(dashboard).to_contain_text("1×16×64×64")
    dashboard.get_by_label("node").select_option("y")
    expect(dashboard).to_contain_text("1×3×64×64")
    expect(dashboard.locator("img.widget-image")).to_be_visible()

    dashboard.get_by_text("Kernels", exact=True).click()
    expect(dashboard.locator("pre").last).to_contain_text("prim_func")

    tuning = run_cell(page, 2)
    expect(tuning).to_contain_text(re.compile(r"[1-9]\d* trials"))
    tuning.get_by_role("button", name="Stop").click()
    expect(tuning).to_contain_text(re.compile(r"ended [1-9]"))
    expect(tuning.get_by_role("button")).to_have_count(0)
    assert page.evaluate("window.hacked") is None

    network = run_cell(page, 3)
    network.get_by_text("Parameters", exact=True).click()
    network.get_by_role("cell", name="layer4.0.conv1.weight").scroll_into_view_if_needed()
    expect(network.get_by_role("columnheader", name="shape")).to_be_in_viewport()


def test_a_tuning_that_is_interrupted_after_a_reload_gives_its_report(page):
    run_cell(page, 0)
    expect(run_cell(page, 2)).to_contain_text(re.compile(r"[1-9]\d* trials"))
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    page.wait_for_function(f"!!{KERNEL}")
    expect(page.get_by_text("as after a reload of the page, interrupt the kernel")).to_be_visible()
    page.evaluate(f"{KERNEL}.interrupt()")
    page.wait_for_function(IS_IDLE)
    expect(run_cell(page, 3)).to_contain_text("It was interrupted")

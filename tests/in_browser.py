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

PATIENCE_MS = 120_000
CELLS = [
    """import numpy as np, tilery as ty
h = ty.relu(ty.conv(ty.image("x", channels=3), 16, kernel=3, padding=1, name="c1"), name="features")
h = ty.conv(h, 24, kernel=3, padding=1, name="<script>window.hacked = 1</script> $x_{1}$")
graph, photo = ty.Graph(ty.conv(h, 3, kernel=1, name="y")), np.ones((1, 3, 64, 64), np.float32)
graph""",
    "ty.explore(ty.compile(graph, photo.shape), photo)",
    'report = ty.tune(graph, photo.shape, budget_s=600, records="r.jsonl")\nprint("ended", report.trials)',
]
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def lab(tmp_path, unused_port, own_jupyter):
    """The address of a notebook in a new server."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    picture = {"text/html": str(ty.Graph(ty.relu(ty.image("x", channels=3)))._repr_html_())}
    notebook.cells[0].outputs = [nbformat.v4.new_output("display_data", picture)]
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
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        yield page
        assert not outside


def run_cell(page, number):
    cell = page.locator(".jp-CodeCell").nth(number)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


def test_flipping_a_mode_picking_a_layer_and_stopping_a_tuning(page):
    saved = page.locator(".jp-CodeCell").first.get_by_role("img", name="graph")
    expect(saved).to_be_visible()  # though the notebook is not trusted
    assert saved.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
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

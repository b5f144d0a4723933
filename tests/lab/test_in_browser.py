import os
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from tests.lab.jupyter import CHROMIUM, server, workbench


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on the PATH")
def test_the_workbench_answers_in_a_real_jupyterlab(tmp_path):
    assert CHROMIUM, "CI may not skip this test"
    with server(tmp_path) as (url, token), workbench(url, token) as lab:
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}api/contents")
        page, title = lab.page, lab.page.locator(".coco-title")
        plot = page.locator(".coco-tradeoff svg")
        expect(page.locator(".coco-right")).to_be_in_viewport(ratio=0.99)

        def shown():
            lab.settle()
            figures = {name: lab.card(name).inner_text() for name in ("accuracy", "flops", "bytes")}
            return figures | {"plot": plot.inner_html()}

        first = shown()
        lab.drag("connectivity", 0.5)
        expect(title).to_contain_text("connectivity=6")
        moved = shown()
        assert all(moved[name] != first[name] for name in first)

        lab.open("Compile")
        page.locator(".coco").get_by_label("reorder").uncheck()
        expect(title).to_contain_text("reorder=False")
        toggled = shown()
        assert [name for name in first if toggled[name] != moved[name]] == ["plot"]

        lab.open("Patterns")
        page.locator(".coco-pattern").first.locator("button:not(.mod-active)").first.click()
        expect(title).to_contain_text("drawn patterns")
        edited = shown()
        assert edited["flops"] != toggled["flops"]
        assert edited["plot"] != toggled["plot"]

        lab.open("Kernels")
        expect(page.locator(".coco-kernels svg")).to_be_visible()
        expect(page.locator(".coco-error")).to_have_count(0)

        # Running the cell again closes the old workbench, and the new one finds its history.
        lab.run_code("old = bench; print('kept', len(old.history))", "kept 4")
        lab.run_cell(0)
        expect(title).not_to_contain_text("drawn")
        lab.settle()
        lab.run_code("print('found', old.comm, len(bench.history))", "found None 5")

"""Serves the page, and answers its requests one at a time."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from ssd_jax.playground import page, views
from ssd_jax.playground.catalog import Catalog
from ssd_jax.playground.form import calls_of
from ssd_jax.playground.guard import Guard
from ssd_jax.playground.work import Stopped, Work
from ssd_jax.utils.errors import InputError

log = logging.getLogger(__name__)

# A small model would otherwise be done before the eye could follow. A backlog is shown faster.
_SECONDS_A_STEP, _MOST_SECONDS_BEHIND = 0.25, 1.5


class Playground:
    """A running page, from `launch`."""

    def __init__(self, catalog: Catalog, host: str, port: int | None) -> None:
        self._catalog, self._worker = catalog, ThreadPoolExecutor(1)
        self._work: Work | None = None
        self._page = page.build(catalog, self._answer)
        # Gradio's defaults come from the environment, and in Colab they make a public link.
        private: Any = {"share": False, "ssr_mode": False, "mcp_server": False, "num_workers": 0}
        # Its default fonts come from Google's servers.
        theme = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"])
        theme.set(block_info_text_color="*neutral_500")
        try:
            _, self.url, _ = self._page.launch(
                server_name=host,
                server_port=port,
                app_kwargs={"middleware": [Middleware(Guard)]},
                theme=theme,
                css=views.CSS,
                height=800,
                footer_links=[],
                run_history=False,
                prevent_thread_lock=True,
                quiet=True,
                **private,
            )
        except OSError:
            place = f"{host}:{port}" if port else host
            raise InputError(f"Can't listen on {place}. Give another port or host.") from None

    def close(self) -> None:
        """Stops any work and frees the port."""
        if self._work:
            self._work.is_stopped = True
        self._page.close(verbose=False)
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _answer(self, form: dict[str, Any]) -> Iterator[str]:
        try:
            yield from self._followed(Work(self._catalog, calls_of(form)))
        except Stopped:  # by `close`
            yield views.note("Stopped.")
        except InputError as error:
            yield views.note(str(error), "mistake")
        except Exception as error:
            log.error("A request failed.", exc_info=error)
            failure = f"This failed with {type(error).__name__}: {error}"
            yield views.note(failure, "mistake")

    def _followed(self, work: Work) -> Iterator[str]:
        self._work, start, step, shown = work, time.monotonic(), None, ""
        future = self._worker.submit(work.run)
        try:
            while not future.done() or work.steps:
                step = work.steps.popleft() if work.steps else step
                if (now := views.progress(work.stage, time.monotonic() - start, step)) != shown:
                    yield (shown := now)
                time.sleep(min(_SECONDS_A_STEP, _MOST_SECONDS_BEHIND / (len(work.steps) + 1)))
            yield views.results(future.result(), work.warnings)
        finally:  # Gradio closes this generator on Stop, and when the browser's tab closes
            work.is_stopped = True

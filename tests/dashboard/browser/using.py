"""What the browser tests do: train into a folder of logs, and work the tab."""

from kit import fit
from lightning.pytorch.loggers import TensorBoardLogger


def train(logs, run, model, callback, steps, **arguments):
    fit(model, callback, steps=steps, logger=TensorBoardLogger(logs, name="", version=run), **arguments)
    return callback


def choose(tab, run):
    tab.get_by_label("Run", exact=True).select_option(run)


def name(tab, text):
    return tab.locator(f'.name[title="{text}"]')


def point_at(page, tab, row, share):
    """Moves the pointer beside a row's name, to a share of the map's width, and returns the tooltip."""
    name(tab, row).scroll_into_view_if_needed()
    label, cells = name(tab, row).bounding_box(), tab.get_by_role("img").bounding_box()
    page.mouse.move(cells["x"] + 1 + share * (cells["width"] - 2), label["y"] + label["height"] / 2)
    return tab.get_by_role("tooltip")


def set_theme(page, tab, theme):
    page.get_by_label("light or dark theme").click()
    page.get_by_role("menuitem", name=theme.title()).click()
    tab.locator(f"html[data-theme={theme}]").wait_for()
    page.get_by_role("menu").wait_for(state="detached")

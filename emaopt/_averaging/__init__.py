"""Averages of params, of other trees and of series."""

# Registers `TrackerState`, so that a restored tracker is recognized without `posthoc`.
from emaopt._averaging import tracker_state  # noqa: F401

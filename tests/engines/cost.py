"""Cost in lines of Python that were run, which unlike time does not depend on what else the machine is doing."""

import sys


async def lines_per_request(fly, requests):
    """Of `await fly(requests)`."""
    lines, before = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    sys.settrace(count)
    try:
        await fly(requests)
    finally:
        sys.settrace(before)
    return lines / requests

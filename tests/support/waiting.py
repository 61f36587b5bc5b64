import anyio


async def until(condition, seconds=20):
    """Wait for something that another thread or task brings about."""
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.002)


def of_type(events, *types):
    return [event for event in events if isinstance(event, types)]


def results_in(history):
    return [part for message in history if message.role == "tool" for part in message.parts]

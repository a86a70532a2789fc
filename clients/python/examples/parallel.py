"""Runs several sandboxes at once, each with a private empty workspace."""

import asyncio

from sandboxd import AsyncSandbox


async def square(number: int) -> int:
    async with AsyncSandbox(workspace=None) as box:
        await box.write_text("square.sh", "echo $(($1 * $1))")
        return int((await box.run(["sh", "square.sh", str(number)])).stdout)


async def main() -> None:
    print(await asyncio.gather(*map(square, range(4))))


asyncio.run(main())

import asyncio
from pathlib import Path

from headrace.producers import Client, RequestError


async def main() -> None:
    async with Client.from_file(Path(__file__).with_name("service.yaml")) as client:
        result = await client.call("direction", {"x": [3, 0, 100]})
        print(result.outputs["direction"])
        try:
            await client.call("direction", {"x": [3, 0, float("nan")]})
        except RequestError as error:
            print(error)


if __name__ == "__main__":
    asyncio.run(main())

"""Prints the model catalogue, from the installed genai-prices.

python scripts/catalogue.py > dsh-providers/src/provider/catalogue.tsv
"""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from importlib.metadata import version

from genai_prices import types
from genai_prices.data import providers

# Their id for a provider, ours, and which of its models we list.
PROVIDERS = {
    "anthropic": ("anthropic", "claude-"),
    "deepseek": ("deepseek", ""),
    "google": ("gemini", "gemini-"),
    "groq": ("groq", ""),
    "mistral": ("mistral", ""),
    "moonshotai": ("moonshot", ""),
    "openai": ("openai", r"gpt-[4-9]|o\d"),
    "openrouter": ("openrouter", "(anthropic|deepseek|google|openai|qwen)/[^:]*$"),
    "together": ("together", ""),
    "x-ai": ("xai", ""),
    "zai": ("zai", ""),
}
NOT_FOR_CHAT = re.compile(
    "audio|embed|guard|image|live|moderation|ocr|orpheus|realtime|search|transcribe|tts|voxtral|whisper"
)
RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


def current(model: types.ModelInfo, today: date) -> list[types.ModelPrice]:
    """Each price that applies at some hour of the day."""
    hours = (datetime(today.year, today.month, today.day, h, 30, tzinfo=UTC) for h in range(24))
    return [model.get_prices(hour) for hour in hours]


def rate(price: types.ModelPrice, name: str) -> Decimal | types.TieredPrices:
    own: Decimal | types.TieredPrices | None = getattr(price, name, None)
    return own or price.input_mtok or Decimal(0)


def cells(prices: list[types.ModelPrice]) -> list[Decimal | int]:
    """The four rates, then for a long prompt its length and four more. Of several, the highest."""
    columns = [[rate(price, name) for price in prices] for name in RATES]
    base = [max(it.base if isinstance(it, types.TieredPrices) else it for it in c) for c in columns]
    tiers = [
        [t for it in c if isinstance(it, types.TieredPrices) for t in it.tiers] for c in columns
    ]
    starts = [tier.start for column in tiers for tier in column]
    long = [max([low, *(t.price for t in column)]) for low, column in zip(base, tiers, strict=True)]
    return [*base, min(starts), *long] if starts else [*base]


def aliases(clause: object) -> Iterator[str]:
    if isinstance(clause, types.ClauseEquals):
        yield clause.equals
    elif isinstance(clause, types.ClauseOr):
        for inner in clause.or_:
            yield from aliases(inner)


def rows(today: date) -> dict[str, str]:
    found: dict[str, str] = {}
    for provider in (it for it in providers if it.id in PROVIDERS):
        name, listed = PROVIDERS[provider.id]
        for model in provider.models:
            prices = current(model, today)
            priced = all(price.input_mtok and price.output_mtok for price in prices)
            if model.deprecated or not priced or NOT_FOR_CHAT.search(model.id):
                continue
            row = "\t".join(str(it) for it in [model.context_window or "-", *cells(prices)])
            for alias in (it.lower() for it in [model.id, *aliases(model.match)]):
                if re.match(listed, alias) and provider.find_model(alias) is model:
                    found[f"{name}/{alias}"] = row
    return found


def main() -> None:
    today = datetime.now(UTC).date()
    print(f"# List prices on {today}, from genai-prices {version('genai-prices')}.")
    print("# That data is under the MIT licence, copyright Pydantic Services Inc.")
    print(
        "# Made by scripts/catalogue.py. Columns: model; context window; US dollars for a million"
    )
    print("# tokens of input, output, cache reads and cache writes; and where a long prompt costs")
    print("# more, the tokens above which it does, and those four prices again.")
    for name, row in sorted(rows(today).items()):
        print(f"{name}\t{row}")


if __name__ == "__main__":
    main()

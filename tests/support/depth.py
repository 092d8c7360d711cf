from hypothesis import settings


def examples(count):
    """So many in `make test-release`, and a share of them in `make test`."""
    return max(count * settings.default.max_examples // 100, 2)

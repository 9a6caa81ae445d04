"""The items of a YAML file, each with the number of its first line."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from mtp.data.fields import has_role
from mtp.data.text import read_pieces, too_long
from mtp.limits import MAX_TEXT_CHARACTERS


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Keeps `- yes` and `- 1.10` as the text that they are."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - the library's own attribute
        first: [(tag, form) for tag, form in forms if tag.endswith((":null", ":merge"))]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: Path) -> Iterator[tuple[int, object]]:
    """The parser holds a whole document, so the file counts as one record against the limit."""
    size, pieces = 0, []
    for piece in read_pieces(path):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_TEXT_CHARACTERS:
            raise too_long(path, 1)
    try:
        loader = _Loader("".join(pieces))
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            value = loader.construct_object(node, deep=True)  # It refuses a list that holds itself.
            if isinstance(value, list) and not any(map(has_role, value[:1])):
                yield from zip(
                    (item.start_mark.line + 1 for item in node.value), value, strict=True
                )
            elif value is not None:
                yield node.start_mark.line + 1, value
    except (RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "on ").split())[:200]
        raise ValueError(f"{path} is not valid YAML ({cause}); fix it, or use JSON") from error

"""A hook for mkdocs. GitHub needs a backslash before a bar in a table's code, and Python-Markdown would show it."""

import re


def on_page_content(html, **_):
    return re.sub(r"<t[dh]\b.*?</t[dh]>", lambda cell: cell[0].replace("\\|", "|"), html)

"""Static files of a web page, including the files that all pages share."""

from pathlib import Path

SHARED_DIRECTORY = Path(__file__).parent
THEME_PATH = SHARED_DIRECTORY / "theme.css"
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data: blob:; media-src blob:; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}


def read_page_files(directory: Path) -> dict[str, tuple[bytes, str]]:
    """Return the content and media type of the shared files and those in `directory`, by URL path.

    These files contain no user data, so they are served without a token.
    """
    return {
        f"/{path.name}".removesuffix("index.html"): (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in (*SHARED_DIRECTORY.iterdir(), *directory.iterdir())
        if path.suffix in _MEDIA_TYPES
    }

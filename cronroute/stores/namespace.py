"""The name that keeps one app's rows apart from another's on a shared server."""

from urllib.parse import quote

from cronroute.errors import ValidationError


def escape_namespace(namespace: object, server: str) -> str:
    """Check a namespace, and return it percent-encoded, which is how servers hold it."""
    if not isinstance(namespace, str) or not namespace:
        raise ValidationError(
            "namespace must be your app's name, such as 'shop'. It keeps apps that share a"
            f" {server} from suppressing each other's tasks."
        )
    return quote(namespace, safe="", errors="surrogatepass")

/** The server's access token, read from the URL or entered in `#token-form`. */
let token = "";

function readUrlToken() {
  // URLSearchParams is not used, because it would decode `+` as a space.
  const encodedToken = /[#?&]token=([^&#]*)/.exec(location.search + location.hash)?.[1];
  try {
    return encodedToken && decodeURIComponent(encodedToken);
  } catch {
    return encodedToken;
  }
}

/** Return `parameters` as `URLSearchParams`, with the token added if there is one. */
export const buildQuery = (parameters = {}) => new URLSearchParams({ ...parameters, ...(token && { token }) });

/**
 * Load the token, and call `onAuthorised` whenever a new token is accepted. Return a function that
 * validates the token with a request to `path`, and shows `#token-form` if the server rejects it.
 */
export function initialiseToken(path, onAuthorised = () => {}) {
  const form = document.getElementById("token-form");
  const errorElement = document.getElementById("token-error");
  async function validateToken() {
    const response = await fetch(`${path}?${buildQuery()}`).catch(() => null);
    const isRejected = response?.status === 401;
    if (response) form.hidden = !isRejected;
    errorElement.textContent = isRejected && token ? "The token is invalid. Use the token that the server printed at start-up." : "";
    return !isRejected;
  }
  async function setToken(newToken) {
    sessionStorage.token = token = newToken;
    if (await validateToken()) onAuthorised();
  }
  form.onsubmit = (event) => {
    event.preventDefault();
    setToken(document.getElementById("token").value.trim());
  };
  addEventListener("hashchange", () => readUrlToken() && setToken(readUrlToken()));
  setToken(readUrlToken() ?? sessionStorage.token ?? "");
  return validateToken;
}

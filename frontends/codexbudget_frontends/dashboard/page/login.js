// Authentication. The login URL's token is exchanged for a cookie, which authorizes the static files, and an
// access key, which authorizes the API.

import { buildQueryString } from "./route.js";

const STORAGE_KEY = "ccxray-key";

/** Return the stored access key, or an empty string. */
export const getAccessKey = () => localStorage.getItem(STORAGE_KEY) ?? "";

/**
 * Exchange the URL's `token` parameter for an access key, and remove the token from the URL.
 *
 * @returns {Promise<boolean>} Whether the URL had a token and the hub accepted it.
 */
export async function logIn() {
  const token = new URLSearchParams(location.search).get("token");
  history.replaceState(null, "", `/${location.hash}`);
  if (!token) return false;
  const response = await fetch("/key.json", { headers: { authorization: `Bearer ${token}` } });
  if (response.ok) localStorage.setItem(STORAGE_KEY, await response.json());
  return response.ok;
}

/**
 * Check by HMAC challenge that the server has the access key, without sending the key.
 *
 * @returns {Promise<boolean>} Whether the server's signature is correct.
 * @throws {TypeError} If the server is unreachable.
 */
export async function verifyHubIdentity() {
  if (!getAccessKey()) return false;
  const challenge = crypto.randomUUID();
  const response = await fetch(
    `/proof.json${buildQueryString({ expiry: getAccessKey().split(".")[0], challenge })}`,
  );
  return response.ok && (await response.json()) === (await computeHmac(getAccessKey(), challenge));
}

/** Return the HMAC-SHA-256 of `message` under `secret`, in hexadecimal. */
async function computeHmac(secret, message) {
  const encoder = new TextEncoder();
  const algorithm = { name: "HMAC", hash: "SHA-256" };
  const cryptoKey = await crypto.subtle.importKey("raw", encoder.encode(secret), algorithm, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign(algorithm, cryptoKey, encoder.encode(message)));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

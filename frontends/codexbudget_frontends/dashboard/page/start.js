// The entry point that logs in and connects. It is separate from main.js, so that login does not wait for the
// views to load.

import { connectToHub, openSocket } from "./connection.js";
import { logIn } from "./login.js";

logIn().then((isNewLogin) => (isNewLogin ? openSocket() : connectToHub()), connectToHub);

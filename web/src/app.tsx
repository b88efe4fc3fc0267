import "./app.css";
import { render } from "preact";
import { connect } from "./server/connection";
import { Shell } from "./shell/shell";
import { followServer } from "./state/live";

followServer();
connect();
render(<Shell />, document.body);

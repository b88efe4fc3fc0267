import assert from "node:assert";
import { chromium } from "./playwright/index.mjs";
import { keepWorking } from "./rounds.mjs";
import { nextStep, ORIGIN } from "./site.mjs";

const browser = await chromium.launch({
  executablePath: "/usr/bin/chromium",
  headless: !process.env.DISPLAY,
  chromiumSandbox: true,
});
const lanes = [];
for (const path of ["/one", "/two", "/three"]) {
  const page = await browser.newPage();
  page.on("crash", () => assert.fail("a page crashed"));
  await page.goto(ORIGIN + path);
  lanes.push(async (round) => {
    await page.click("button");
    assert.equal(await page.textContent("button"), String(round + 1));
    if (round % 10 === 0) assert((await page.screenshot()).length);
    await nextStep(path);
  });
}
keepWorking(...lanes);

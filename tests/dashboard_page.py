"""A dashboard as a browser shows it."""

from selenium.webdriver.common.by import By

from deployment import wait_for


class DashboardPage:
    def __init__(self, browser):
        self.browser = browser

    def visit(self, url, token, width=1200):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(f"{url}?token={token}")
        self.wait_for("#link", "Live")
        # A blocked request, a script's error and a malformed chart are all logged.
        assert self.browser.get_log("browser") == []

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)"
        return [" ".join(text.split()) for text in self.browser.execute_script(script, selector)]

    def wait_for(self, selector, words):
        try:
            wait_for(lambda: words in " ".join(self.texts(selector)), timeout_s=60)
        except AssertionError:
            raise AssertionError(f"{words!r} is not in {self.texts(selector)}") from None

    def overflows(self):
        script = "const e = document.documentElement; return e.scrollWidth > e.clientWidth"
        return self.browser.execute_script(script)

"""Playwright's options for the screens that the web page is checked on."""

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}

"""Images, and the builds of templates."""

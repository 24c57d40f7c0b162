# The look of the site. `make docs` and `neurobench site` copy this file to a scratch folder, with the pages as
# Markdown and their order in _contents.yml, and run Quarto there.
project:
  type: website

metadata-files: [_contents.yml]

website:
  page-navigation: true
  bread-crumbs: false
  sidebar:
    style: docked
    search: true

format:
  html:
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-implicit_figures
    theme:
      light: [default, site.scss]
      dark: [default, site.scss, dark.scss]
    respect-user-color-scheme: true
    highlight-style: github
    html-math-method: mathml # the browser's own, so that no script is fetched
    toc: true
    toc-expand: true
    grid:
      sidebar-width: 260px
      body-width: 960px
      margin-width: 200px

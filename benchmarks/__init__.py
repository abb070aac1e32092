"""Times jaxdense beside its peers. Run ``make bench``; docs/performance.md gives the method."""

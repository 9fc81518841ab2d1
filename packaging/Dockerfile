# The image is the static program and nothing else. Build it in the folder that the archive unpacks
# to; that needs no compiler and no download.
FROM scratch
COPY didbot-meter /didbot-meter
USER 65532:65532
ENTRYPOINT ["/didbot-meter"]
CMD ["serve", "--config", "/etc/didbot/didbot.toml"]
HEALTHCHECK --start-period=10s CMD ["/didbot-meter", "health", "--config", "/etc/didbot/didbot.toml"]

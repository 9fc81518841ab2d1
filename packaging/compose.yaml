# A Compose project of its own, because `pdsadmin update` replaces /pds/compose.yaml and restarts
# all that is in it.
name: didbot-meter
services:
  didbot-meter:
    container_name: didbot-meter
    build: .
    # The stock install's Watchtower would look for this image in a registry.
    labels:
      com.centurylinklabs.watchtower.enable: "false"
    # As Caddy and the PDS are, so that all three meet on 127.0.0.1.
    network_mode: host
    restart: unless-stopped
    # A slow upload must not make a restart outlast Caddy's lb_try_duration.
    stop_grace_period: 4s
    # Refusals are logged with their account or address, and Docker would keep them for good.
    logging:
      driver: local
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # From .env, a link to /pds/pds.env. The proxy gets none of the PDS's other secrets.
    environment:
      PDS_JWT_SECRET: ${PDS_JWT_SECRET:?link /pds/pds.env to .env in this folder}
      PDS_RATE_LIMIT_BYPASS_KEY: ${PDS_RATE_LIMIT_BYPASS_KEY:-}
    volumes:
      # The folder, because a mount of the file would go on showing it as it was before an edit.
      - type: bind
        source: /etc/didbot
        target: /etc/didbot
        read_only: true
      - type: bind
        source: /var/lib/didbot-meter
        target: /var/lib/didbot-meter

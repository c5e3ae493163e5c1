# Builds and runs one normserve container, with its plans in a volume:
#   docker compose -f deploy/compose.yaml up --build
name: normserve

services:
  normserve:
    image: normserve:latest
    build: ..
    ports:
      - 127.0.0.1:8000:8000 # set API keys before you publish this port to other machines
    environment:
      NORMSERVE_API_KEYS: ${NORMSERVE_API_KEYS:-}
      # Without API keys, list each domain name that clients use. IP addresses and the name normserve need no entry.
      NORMSERVE_ALLOWED_HOSTS: ${NORMSERVE_ALLOWED_HOSTS:-}
    volumes:
      - data:/data
    tmpfs:
      # Keep the drivers' caches in memory, where uploaded models cannot fill their disk.
      - /cache:exec,mode=1777,size=256m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 4g
    stop_grace_period: 30s # must be longer than --drain-seconds
    restart: unless-stopped

volumes:
  data:

# docker compose -f deploy/compose.yaml up --build
name: normserve

services:
  normserve:
    image: normserve:latest
    build: ..
    ports:
      - 127.0.0.1:8000:8000 # set keys before you open it to other machines
    environment:
      NORMSERVE_API_KEYS: ${NORMSERVE_API_KEYS:-}
      # With no key, list each domain name that clients call it by. Addresses and the name normserve need no entry.
      NORMSERVE_ALLOWED_HOSTS: ${NORMSERVE_ALLOWED_HOSTS:-}
    volumes:
      - data:/data
    tmpfs:
      - /cache:exec,mode=1777,size=256m # the drivers' caches, off the disk that takes uploaded models
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 4g
    stop_grace_period: 30s # longer than --drain-seconds
    restart: unless-stopped

volumes:
  data:

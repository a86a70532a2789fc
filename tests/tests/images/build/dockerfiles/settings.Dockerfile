FROM localhost/base AS parent
ONBUILD RUN echo triggered >/trigger
ONBUILD ENV TRIGGERED=yes

FROM parent
MAINTAINER Ann <ann@example.com>
ARG PORT=8080
LABEL one=1 "two words"="a \"b\"" \
      base=replaced
EXPOSE 80 53/udp $PORT/tcp
VOLUME ["/tmp"]
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=1m30s --timeout=3s --retries=2 CMD test -e /trigger
ENTRYPOINT exec sleep 1
ONBUILD LABEL later=yes

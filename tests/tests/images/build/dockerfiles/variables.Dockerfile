ARG BASE=localhost/base
ARG GLOBAL=outer
FROM ${BASE}
ARG GIVEN=default
ARG GLOBAL
ARG EMPTY
ENV A=1 B="two words" C=three\ words
ENV A=2 OLD=$A
ENV LEGACY a value with spaces
ENV PATH=/opt/bin:$PATH FALLBACK=${EMPTY:-fallback} OTHER=${GIVEN:+set} LITERAL='$A' ESCAPED=\$A
RUN printf '%s\n' "$GIVEN" "$GLOBAL" "${EMPTY-unset}" "$A $OLD" "$B" "$C" "$LEGACY" "$PATH" "$FROM_BASE" >/seen
COPY a.txt /${GIVEN}/${A}.txt
LABEL given=$GIVEN

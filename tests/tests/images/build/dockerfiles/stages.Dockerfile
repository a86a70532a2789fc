FROM localhost/base AS tools
ENV STAGE=tools
WORKDIR /out
RUN echo built >artifact && mkdir lib && echo so >lib/a.so.1 && ln -s a.so.1 lib/a.so && chmod 750 artifact

FROM tools AS more
RUN echo "$STAGE" >more

FROM localhost/base AS unused
RUN exit 1

FROM scratch
COPY --from=localhost/base /bin/busybox /bin/sh
COPY --from=0 /out/lib /lib/
COPY --from=more /out/more /out/art* /app/
ENTRYPOINT ["/bin/sh"]

FROM scratch
ADD base.tar /
ENV PATH=/usr/local/bin:/bin FROM_BASE=yes
LABEL base=yes
CMD ["sh"]

// What the diff form remembers between visits, until the page is loaded again.

export const drafts = {
  /** The devices, baseline and options of the latest diff. */
  usual: {},
  /** Settings for the next visit alone. */
  next: {},
  /** The files that each job was sent, by its id, since the server keeps none of a job that failed. */
  files: new Map(),
};

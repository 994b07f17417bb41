// Swagger UI lays a JSON reply out by parsing it into doubles, which rounds 64-bit integers. So it is handed text.

function layOut(text) {
  const keepDigits = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  try {
    return JSON.stringify(JSON.parse(text, keepDigits), null, 2);
  } catch {
    return text; // it is no JSON, or the browser cannot give a number's source
  }
}

const exactReplies = () => ({
  wrapComponents: {
    responseBody:
      (Original, { React }) =>
      (props) => {
        const isJson = /json/i.test(props.contentType) && typeof props.content === "string";
        return React.createElement(
          Original,
          isJson ? { ...props, content: layOut(props.content), contentType: "text/plain" } : props,
        );
      },
  },
});

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
  plugins: [exactReplies],
});
